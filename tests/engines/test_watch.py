"""What a watch knows of the user's code."""

from rollick.engines.fused.watch import Watch


class Counter:
    @property
    def count(self):
        return 3

    def doubled(self):
        return 2 * self.count


def test_a_name_counts_only_if_code_that_may_run_has_it():
    counter = Counter()
    counter.unread = 1
    watch = Watch({"self": counter}, ["doubled"])
    assert watch.names(counter, "count")
    assert not watch.names(counter, "unread")
    assert not Watch({"self": counter}).names(counter, "count")
