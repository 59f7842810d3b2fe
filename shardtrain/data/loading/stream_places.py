"""A stream's samples as they come from its workers, with the way back to where each worker stood."""

import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from shardtrain.errors import ShardtrainError

SAMPLES_PER_MESSAGE = 32


class WorkerMessage(NamedTuple):
    worker: int
    samples: list[Any]
    state: bytes | None
    """Before these samples: the stream's and the global generators', pickled. Not every message has it."""


class Place(NamedTuple):
    """In one worker's stream: so many messages after a state, or after the start."""

    state: Any = None
    skip: int = 0


class Messages(Iterator[Any]):
    """Workers send a message each in turn, so a place in the stream is a round, and some samples of that."""

    def __init__(self, messages: Iterator[WorkerMessage], places: Sequence[Place]) -> None:
        self._messages, self._places = messages, list(places)
        self._round: list[int] = []  # the workers whose messages of this round have been opened
        self._unopened: deque[WorkerMessage] = deque()
        self._samples: deque[Any] = deque()
        self._error: ShardtrainError | None = None
        self.in_round = 0
        """The samples that have been taken in this round."""

    def __next__(self) -> Any:
        if not self._samples:
            if self._error and not self._unopened:
                raise self._error
            self._open(self._unopened.popleft() if self._unopened else next(self._messages))
        self.in_round += 1
        return self._samples.popleft()

    def places(self) -> list[Place]:
        """Of each worker, at the start of this round."""
        return [
            place._replace(state=pickle.loads(place.state)) if isinstance(place.state, bytes) else place
            for place in self._places
        ]

    def upcoming(self) -> list[Any] | None:
        """The next samples, from every worker. None if the stream fails there, which taking them will say."""
        try:
            while len(self._unopened) < len(self._places) and (message := next(self._messages, None)):
                self._unopened.append(message)
        except ShardtrainError as error:
            self._error = error
        samples = chain(self._samples, *(message.samples for message in self._unopened))
        return None if self._error else list(islice(samples, len(self._places) * SAMPLES_PER_MESSAGE))

    def _open(self, message: WorkerMessage) -> None:
        if self._round and message.worker <= self._round[-1]:
            for worker in self._round:
                self._places[worker] = self._places[worker]._replace(skip=self._places[worker].skip + 1)
            self._round, self.in_round = [], 0
        self._round.append(message.worker)
        if message.state is not None:
            self._places[message.worker] = Place(message.state)
        self._samples.extend(message.samples)
