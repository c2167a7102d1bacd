import sys
import threading

import stepmeter as sm
from stepmeter.callbacks.watchdog.diagnosis import diagnose
from support.toy import sentences
from support.trainers import train


def test_any_thread_can_diagnose_a_live_run(tmp_path):
    texts = []

    class Ask(sm.Callback):
        def on_before_update(self, update):
            if self.run.step == 1:
                asker = threading.Thread(target=lambda: texts.append(diagnose(self.run)))
                asker.start()
                asker.join()

    train("loop", tmp_path, Ask(), workers=1)
    assert "step 2, part optimizer: it is at test_diagnosis.py:" in texts[0]
    assert "in on_before_update" in texts[0]
    assert "Thread stepmeter-logs" in texts[0]
    assert "Loader workers:\n  pid " in texts[0]


def test_another_thread_can_write_events_and_flush_while_training_goes_on(tmp_path):
    class Interfere(sm.Callback):
        def on_train_begin(self, run):
            self.count, self.done = 0, threading.Event()
            self.thread = threading.Thread(target=self.interfere)
            self.thread.start()

        def on_step_close(self, run):
            run.event("step")
            run.directory.flush(wait=False)

        def on_epoch_end(self, epoch):
            self.done.set()
            self.thread.join()

        def interfere(self):
            while not self.done.is_set():
                self.run.event("other", number=self.count)
                self.count += 1
                self.run.flush()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        run = train("loop", tmp_path, other := Interfere(), data=sentences(100), batch_size=1)
    finally:
        sys.setswitchinterval(interval)
    assert run.column("step") == list(range(1, 101))
    assert len(run.events("step")) == 100
    assert [event["number"] for event in run.events("other")] == list(range(other.count))
