"""How often a client repeats its status."""

from cefhri.federation.status_throttle import StatusThrottle


def test_an_unchanged_status_backs_off_to_the_maximum_interval():
    throttle = StatusThrottle()
    send_times_s = [
        now_s for now_s in range(0, 80, 2) if throttle.admit_status(b"a", now_s, use_backoff=True)
    ]
    assert send_times_s == [0, 2, 4, 8, 16, 32, 52, 72]


def test_a_change_a_reset_or_disabling_the_backoff_admits_the_status_at_once():
    def create_backed_off_throttle():
        throttle = StatusThrottle()
        for now_s in (0, 10):
            throttle.admit_status(b"a", now_s, use_backoff=True)
        return throttle

    assert create_backed_off_throttle().admit_status(b"b", 11, use_backoff=True)
    assert create_backed_off_throttle().admit_status(b"a", 11, use_backoff=False)
    throttle = create_backed_off_throttle()
    assert not throttle.admit_status(b"a", 11, use_backoff=True)
    throttle.reset()
    assert throttle.admit_status(b"a", 11, use_backoff=True)
