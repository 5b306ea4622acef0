"""The kubelet and the API server."""

from tests.soak.faults.base import Fault, kind


@kind(weight=5, lasts=0.15)
class RestartKubelet(Fault):
    def begin(self, rig):
        rig.kubelet.stop()

    def end(self, rig):
        rig.kubelet.start()


@kind(weight=1)
class DropStreams(Fault):
    def begin(self, rig):
        rig.kubelet.hang_up()


@kind(weight=1)
class DeleteSockets(Fault):
    def begin(self, rig):
        rig.kubelet.delete_sockets()


@kind(weight=4)
class ApiErrors(Fault):
    code: int
    count: int

    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice((200, 401, 403, 409, 429, 500, 503)), random.randint(1, 2))

    def begin(self, rig):
        rig.api.errors = [self.code] * self.count


@kind(weight=1, lasts=0.3)
class ApiOutage(Fault):
    def begin(self, rig):
        rig.api.down = True
        rig.api.end_watches()

    def end(self, rig):
        rig.api.down = False


@kind(weight=1)
class EndWatch(Fault):
    code: int | None

    @classmethod
    def draw(cls, random, cards):
        return cls(random.choice((None, 410, 500)))

    def begin(self, rig):
        rig.api.end_watches(self.code)


@kind(weight=3)
class StripLabels(Fault):
    def begin(self, rig):
        rig.api.strip_labels()
