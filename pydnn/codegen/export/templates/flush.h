
/* Along time, each output begins with DELAY frames of zeros. */
$macros

/* End a stream: give its last frames, and begin anew. The result is that of ${name}_run. */
int ${name}_flush(
    ${name}_state *state,
    ${name}_scratch *scratch$parameters);
