/* The model "$name", exported by pydnn. It needs no runtime, heap or start-up call.
 *
 * Tensors are dense, and may lie at any address that suits their type. An output may not overlap
 * an input. A tensor has COUNT elements in a call, and an array of CAPACITY always holds them.
 */
#ifndef ${name}_INCLUDED
#define ${name}_INCLUDED

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
$helpers$macros

/* One for each stream. It is plain data, which memcpy saves and restores. */
typedef struct ${name}_state {
$members
} ${name}_state;

/* One for each thread. It holds nothing between calls. */
typedef struct ${name}_scratch {
    uint64_t words[$scratch_words];
} ${name}_scratch;

/* Begin a stream. */
void ${name}_reset(${name}_state *state);

/* Take one frame. The result is 0, or a status for ${name}_error, and the state is then as it was. */
int ${name}_run(
    ${name}_state *state,
    ${name}_scratch *scratch$parameters);
$flush
const char *${name}_error(int status);

#ifdef __cplusplus
}
#endif

#endif
