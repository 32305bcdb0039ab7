/* Denoise raw floats from the standard input, a chunk at a time. See causal_denoiser.py. */

#include <stdio.h>
#include <string.h>

#include "denoiser.h"

static denoiser_state state;
static denoiser_scratch scratch;
static float noisy[denoiser_in_noisy_COUNT], clean[denoiser_out_clean_CAPACITY];
static size_t to_skip = denoiser_out_clean_DELAY, owed;

/* Leaves out the zeros of the delay, and what comes of the zeros that filled the last chunk. */
static void write_clean(size_t count) {
    size_t skipped = count < to_skip ? count : to_skip;
    size_t written = count - skipped < owed ? count - skipped : owed;
    fwrite(clean + skipped, sizeof(float), written, stdout);
    to_skip -= skipped, owed -= written;
}

static int fail(int status) { return fprintf(stderr, "%s\n", denoiser_error(status)), 1; }

int main(void) {
    size_t count;
    int status;
    denoiser_reset(&state);
    while ((count = fread(noisy, sizeof(float), denoiser_in_noisy_COUNT, stdin))) {
        memset(noisy + count, 0, sizeof noisy - count * sizeof(float));
        if ((status = denoiser_run(&state, &scratch, noisy, clean))) return fail(status);
        owed += count;
        write_clean(denoiser_out_clean_COUNT);
    }
    if ((status = denoiser_flush(&state, &scratch, clean))) return fail(status);
    write_clean(denoiser_out_clean_FLUSH_COUNT);
}
