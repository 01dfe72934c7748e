from threading import Thread

from tests.rig import cache
from tests.rig.support import wait_until


def test_those_who_wait_for_a_lock_get_it_in_the_order_they_came(tmp_path, monkeypatch):
    waiting, served = [], []
    monkeypatch.setattr(cache, "CACHE", tmp_path)
    monkeypatch.setattr(cache, "say", waiting.append)

    def queue_up(number):
        with cache.locked("vm", "the VM"):
            served.append(number)

    threads = [Thread(target=queue_up, args=[number]) for number in range(8)]
    with cache.locked("vm", "the VM"):
        for ahead, thread in enumerate(threads):
            thread.start()
            wait_until(lambda ahead=ahead: len(waiting) > ahead, "it to queue", interval=0.001)
        assert served == []
    for thread in threads:
        thread.join()
    assert served == list(range(8))
