/* Smooth the numbers on the standard input, with the cell that own_cell.py has trained. */

#include <stdio.h>

#include "smoother.h"

static smoother_state state;
static smoother_scratch scratch;
static float noisy[smoother_in_noisy_CAPACITY], smoothed[smoother_out_smoothed_CAPACITY];

int main(void) {
    int count = 0;
    while (count < smoother_in_noisy_CAPACITY && scanf("%f", &noisy[count]) == 1) count++;
    if (scanf(" %*c") != EOF) return fputs("expected only numbers, and not too many\n", stderr), 1;
    smoother_reset(&state);
    int status = smoother_run(&state, &scratch, count, noisy, smoothed);
    if (status) return fprintf(stderr, "%s\n", smoother_error(status)), 1;
    for (int t = 0; t < count; t++) printf("%.6f\n", smoothed[t]);
}
