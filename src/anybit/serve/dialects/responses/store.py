"""Keeps the latest responses in memory, for later requests to name."""

import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from anybit.serve.dialects.responses.items import InputItems, Item, Reference
from anybit.serve.errors import ApiError
from anybit.serve.settings import MAX_IMAGE_BODY_BYTES

MAX_STORED_BYTES = 2**28
_OVERHEAD_BYTES = 512  # of Python's objects, for a record or a turn
_ITEMS: TypeAdapter[list[Item]] = TypeAdapter(InputItems)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It tells which response holds the item."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Thread(NamedTuple):
    """A conversation that is about to get a response."""

    turns: tuple[bytes, ...]  # the stored ones
    items: Sequence[Item]  # all, with no references
    new_items: Sequence[Item]


class _Record(NamedTuple):
    response: bytes
    turns: tuple[bytes, ...]  # each has a response's id, and the items of its input and output

    @property
    def own_bytes(self) -> int:
        return _OVERHEAD_BYTES + len(self.response) + 8 * len(self.turns)


class Store:
    """The least recently used leave first. Each holds its whole conversation, whose turns it shares
    with the others, so none is harmed when an earlier one leaves."""

    def __init__(self) -> None:
        self._records: OrderedDict[str, _Record] = OrderedDict()
        self._holders: Counter[bytes] = Counter()  # of each turn
        self._bytes = 0
        self._lock = threading.RLock()

    def response(self, id: str) -> bytes:
        return self._record(id).response

    def thread(self, previous_id: str | None, items: Sequence[Item]) -> Thread:
        turns = self._record(previous_id, "previous_response_id").turns if previous_id else ()
        if sum(map(len, turns)) > MAX_IMAGE_BODY_BYTES:
            message = f"The conversation is over {MAX_IMAGE_BODY_BYTES >> 20} MiB. Begin another."
            raise ApiError(400, message, "previous_response_id", "context_length_exceeded")
        earlier = _ITEMS.validate_python([x for each in turns for x in json.loads(each)["items"]])
        items = self._resolved(items)
        return Thread(turns, [*earlier, *items], items)

    def keep(self, thread: Thread, response: dict[str, Any]) -> None:
        inputs = [each.model_dump(exclude_unset=True) for each in thread.new_items]
        turn = _encoded({"id": response["id"], "items": [*inputs, *response["output"]]})
        record = _Record(_encoded(response), (*thread.turns, turn))
        with self._lock:
            self._records[response["id"]] = record
            self._holders.update(record.turns)
            self._bytes += record.own_bytes + self._unshared_bytes(record)
            while self._bytes > MAX_STORED_BYTES:
                self.delete(next(iter(self._records)))

    def delete(self, id: str) -> None:
        with self._lock:
            record = self._record(id)
            del self._records[id]
            self._bytes -= record.own_bytes + self._unshared_bytes(record)
            self._holders.subtract(record.turns)
            for turn in record.turns:
                if not self._holders[turn]:
                    del self._holders[turn]

    def _unshared_bytes(self, record: _Record) -> int:
        return sum(_OVERHEAD_BYTES + len(each) for each in record.turns if self._holders[each] == 1)

    def _record(self, id: str, param: str | None = None) -> _Record:
        with self._lock:
            if id in self._records:
                self._records.move_to_end(id)
                return self._records[id]
        message = (
            f"Response {id[:80]!r} is not stored. The server keeps only the latest, until it "
            "stops, and none with store false. Send the whole conversation as input."
        )
        if param == "previous_response_id":
            raise ApiError(400, message, param, "previous_response_not_found")
        raise ApiError(404, message, param)

    def _resolved(self, items: Sequence[Item]) -> list[Item]:
        @cache
        def outputs(response_id: str) -> dict[str, Any]:
            response = json.loads(self._record(response_id, "input").response)
            return {each["id"]: each for each in response["output"]}

        def named(id: str) -> Item:
            unused = outputs("resp_" + id.partition("_")[2].partition("_")[0])
            if id not in unused:
                raise ApiError(400, f"Item {id[:80]!r} is unknown, or is given twice.", "input")
            return _ITEMS.validate_python([unused.pop(id)])[0]

        return [named(each.id) if isinstance(each, Reference) else each for each in items]


def _encoded(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
