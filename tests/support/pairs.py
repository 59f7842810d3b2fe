"""Few cases in place of a cross product: most faults need only one or two settings to show."""

from itertools import combinations, product


def covering_pairs(*settings, where=lambda *case: True):
    """Cases among which each value meets each value of every other setting, as far as `where` allows."""
    candidates = {case: set(combinations(enumerate(case), 2)) for case in product(*settings) if where(*case)}
    uncovered, chosen = set().union(*candidates.values()), []

    def merit(case):
        """The most new pairs, and then the least in common with earlier cases, so that values take turns."""
        repeats = sum(len(candidates[case] & candidates[earlier]) for earlier in chosen)
        return len(candidates[case] & uncovered), -repeats

    while uncovered:
        chosen.append(max(candidates, key=merit))
        uncovered -= candidates[chosen[-1]]
    return [case for case in candidates if case in chosen]
