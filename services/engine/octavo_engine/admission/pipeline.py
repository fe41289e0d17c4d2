from octavo_engine.admission.quarantine import Quarantine
from octavo_engine.admission.resources import Resources
from octavo_engine.scheduling.scheduler import Scheduler


class Admission:
    """The one path of a request: quarantine, then its resources, then the scheduler.

    No stage calls another. Each holds a request until `advance` takes it on to the next.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.quarantine = Quarantine(on_trial=scheduler.waiting.only)
        self.resources = Resources(image_tokens=scheduler.capacity.image_tokens)
        self._scheduler = scheduler

    def advance(self) -> None:
        for arrival in self.quarantine.take_cleared():
            if any(arrival.needs):
                self.resources.acquire(arrival.request, arrival.needs, is_on_trial=bool(arrival.trial))
            else:
                self._scheduler.add(arrival.request)
        for request in self.resources.take_ready():
            self._scheduler.add(request)

    def remove(self, request_id: int) -> None:
        """End a request, wherever it is."""
        self.quarantine.discard(request_id)
        self.resources.release(request_id)
        self._scheduler.abort(request_id)
