"""Which data-dependent sizes and branches runs have reached."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dynvm.bytecode import opcodes
from dynvm.bytecode.analysis import Analysis, Branch, Count
from dynvm.ir.size_text import parse_size
from dynvm.testing.solving import names_in
from dynvm.vm.machine import VirtualMachine
from dynvm.vm.observing import Observation, Observer


class Goal(NamedTuple):
    site: Count | Branch
    value: int | None  # None is the bound; for a branch, 1 is its first side


class Sighting(NamedTuple):
    site: Count | Branch
    value: int
    bound: int | None


def _first_reads(analysis: Analysis) -> list[Count]:
    """A count that may stay on a GPU is read in two places. An observer has it read in the first."""
    return list({count.name: count for count in reversed(analysis.counts)}.values())[::-1]


class Tracker:
    def __init__(self, vm: VirtualMachine, analysis: Analysis) -> None:
        self._observer = Observer(vm, (opcodes.READ, opcodes.JUMP_UNLESS), 1 << 18)
        sites: list[Count | Branch] = [*_first_reads(analysis), *analysis.branches]
        self._sites, chosen = {site.pc: site for site in sites}, {variable.name for variable in analysis.variables}
        self._needs = {count: names_in(count.bound) for count in _first_reads(analysis) if count.bound}
        self.goals = [
            Goal(c, v) for c in _first_reads(analysis) if c.is_size for v in (0, 1, None) if v is not None or c.bound
        ]
        # A branch on the inputs' sizes alone is reached by drawing those, and no data can help.
        on_data = [b for b in analysis.branches if b.condition is None or names_in(b.condition) - chosen]
        self.goals += [Goal(branch, side) for branch in on_data for side in (0, 1)]

    def run(self, feed: Mapping[str, object], sizes: Mapping[str, int]) -> tuple[Observation, list[Sighting]]:
        seen, known, found = self._observer.run(feed), dict(sizes), []
        for event in seen.events:
            site, value = self._sites.get(event.pc), event.ints[0]
            if isinstance(site, Count):
                known[site.name] = value
                bound = parse_size(site.bound, known) if site.bound and self._needs[site] <= known.keys() else None
                found.append(Sighting(site, value, bound if type(bound) is int else None))
            elif site:
                found.append(Sighting(site, int(value != 0), None))
        return seen, found

    def distance(self, goal: Goal, feed: Mapping[str, object], sizes: Mapping[str, int]) -> float:
        wanted = (
            (x.value, x.bound if goal.value is None else goal.value)
            for x in self.run(feed, sizes)[1]
            if x.site is goal.site
        )
        return min((abs(value - aim) for value, aim in wanted if aim is not None), default=float("inf"))


def summary(analysis: Analysis, sightings: set[Sighting]) -> Iterator[str]:
    """A line for each size and branch."""
    for count in _first_reads(analysis):
        if count.is_size:
            seen = [each for each in sightings if each.site is count]
            values = {each.value for each in seen}
            aims = {"0": 0 in values, "1": 1 in values}
            aims |= {"its bound": any(0 < each.value == each.bound for each in seen)} if count.bound else {}
            reached, missed = (", ".join(aim for aim, hit in aims.items() if hit == side) for side in (True, False))
            parts = [f"reached {reached}"] * bool(reached) + [f"never {missed}"] * bool(missed)
            shown = f"{'; '.join(parts)}; at most {max(values)}" if values else "never computed"
            yield f"size at {count.origin}: {shown}"
    for origin in dict.fromkeys(branch.origin for branch in analysis.branches):
        sides = {each.value for each in sightings if isinstance(each.site, Branch) and each.site.origin == origin}
        shown = ["never reached", "only false", "only true", "both ways"][(0 in sides) + 2 * (1 in sides)]
        yield f"branch at {origin}: {shown}"
