import numpy as np

import dynvm
from dynvm.bytecode import opcodes
from dynvm.vm.observing import Observer
from tests.support import assert_same, compiled, noise

FOUND = "g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }"


def test_the_count_that_a_run_reads_is_recorded_with_its_memory():
    x = np.maximum(noise(5000), 0)
    seen = Observer(compiled(FOUND), [opcodes.READ]).run({"x": x})
    assert_same(seen.outputs, [np.argwhere(x).T])
    (event,) = seen.events
    assert event.ints[0] == np.count_nonzero(x) and seen.start <= event.start <= event.end <= seen.end
    assert seen.outputs[0].nbytes <= seen.peak_bytes < 2 * seen.outputs[0].nbytes


def test_a_full_log_and_a_failure_are_reported():
    observer = Observer(compiled(FOUND), [opcodes.ALLOCATE], words=8)
    seen = observer.run({"x": noise(3)})
    assert len(seen.events) == 1 and not seen.is_whole
    assert isinstance(observer.run({}).error, dynvm.InputError)
