/* Runs a few frames of "$name" against stored results, and prints the error and the time of a call.
 *
 * It needs only puts and clock. Without a C library, define those two, and CLOCKS_PER_SEC.
 */
#include "$name.h"

#if __STDC_HOSTED__
#include <stdio.h>
#include <time.h>
#else
typedef long clock_t;
int puts(const char *text);
clock_t clock(void);
#endif

#define FRAMES $frames
#define LAG $lag /* calls before them, while the outputs are delayed */
#define TOLERANCE $tolerance /* of an output's largest value */
#define NOT_FINITE 1.7e308

static ${name}_state state;
static ${name}_scratch scratch;
$arrays

static uint32_t drawn;
static double error;

static float draw(void) {
    uint32_t n = drawn++;
    return (float)(((n * n + n) * 2654435761u >> 20) + 1) / 8192;
}

static void compare(double got, double want, double scale) {
    double gap = (got - got == 0 ? got : NOT_FINITE) - want;
    gap = (gap < 0 ? -gap : gap) / scale;
    if (gap > error) error = gap;
}

static int run(void) { return ${name}_run(&state, &scratch$arguments); }

/* Prints a label, a number with two decimals, and a unit. */
static void say(const char *label, double number, const char *unit) {
    char line[80], digits[12], *end = line;
    uint32_t rest = number < 4e7 ? (uint32_t)(number * 100 + 0.5) : 4000000000u;
    int count = 0;
    while (*label) *end++ = *label++;
    for (; rest || count < 3; rest /= 10) digits[count++] = (char)('0' + rest % 10);
    while (count--) {
        *end++ = digits[count];
        if (count == 2) *end++ = '.';
    }
    while ((*end++ = *unit++)) continue;
    puts(line);
}

int main(void) {
    long i, calls = 0;
    int frame, status;
    clock_t start, now;
    (void)draw, (void)compare; /* Some models need only one of them. */
    ${name}_reset(&state);
    for (frame = -LAG; frame < FRAMES; frame++) {
$fills
        if ((status = run())) {
            puts(${name}_error(status));
            return 1;
        }
        if (frame < 0) continue;
$comparisons
    }
    start = clock();
    do {
        for (i = 1 + calls / 8; i > 0; i--, calls++) run();
        now = clock();
    } while (now != (clock_t)-1 && now - start < CLOCKS_PER_SEC / 10 && calls < 1000000);
    say("error: ", error * 1e6, " millionths of an output's largest value");
    say("a call: ", (double)(now - start) * 1e6 / CLOCKS_PER_SEC / (double)calls, " us");
    puts(error <= TOLERANCE ? "passed" : "FAILED");
    return error <= TOLERANCE ? 0 : 1;
}
