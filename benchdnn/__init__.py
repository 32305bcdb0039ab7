"""The test and benchmark command, after oneDNN's. Only its flags are public.

cli       main, help and the exit status
script    the state machine: words (from `words`) become sweeps of tasks
jobs      tasks on several processes
modes     what each mode does with one task; `timing` and `perf` serve mode P
report    status lines, the summary and JUnit
peers/    the race against other libraries
driver    what a driver provides, with `options`; drivers/ holds them
"""
