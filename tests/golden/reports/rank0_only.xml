<?xml version="1.0" encoding="utf-8"?>
<testsuites tests="1" failures="1" errors="0" name="hangdoctor">
  <testsuite tests="1" failures="1" errors="0" name="hangdoctor" skipped="0">
    <testcase name="missing-call in train.py" file="train.py" line="28" classname="hangdoctor">
      <failure type="missing-call" message="only rank 0 calls `all_reduce` at call 26 of the default group">deadlock (proven): only rank 0 calls `all_reduce` at call 26 of the default
  group

  call   rank 0                             ranks 1-2
    25   all_reduce float32[9]              all_reduce float32[9]
  &gt; 26   all_reduce float32[]               barrier
         train.py:15 in log                 train.py:29
         train.py:28

  27 |     if rank == 0:
&gt; 28 |         log("epoch_seconds", time.monotonic() - started)

at fault: rank 0 (node-a, pid 4211)
help: make the call on every rank, or drop it
more: hangdoctor explain missing-call
</failure>
    </testcase>
    <system-out>deadlock (proven): only rank 0 calls `all_reduce` at call 26 of the default
  group

  call   rank 0                             ranks 1-2
    25   all_reduce float32[9]              all_reduce float32[9]
  &gt; 26   all_reduce float32[]               barrier
         train.py:15 in log                 train.py:29
         train.py:28

  27 |     if rank == 0:
&gt; 28 |         log("epoch_seconds", time.monotonic() - started)

at fault: rank 0 (node-a, pid 4211)
help: make the call on every rank, or drop it
more: hangdoctor explain missing-call
</system-out>
  </testsuite>
</testsuites>
