import threading

import stepmeter as sm
from stepmeter.callbacks.watchdog.diagnosis import diagnose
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
