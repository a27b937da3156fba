"""The rewriting of right recursion as left recursion.

GBNF forbids left recursion, so its users write `list ::= item "," list | item`. An Earley parser, which llguidance is,
pays for that at every step, in proportion to the length of the list so far. Left recursion costs it nothing.
"""

from gpullm.constraints.gbnf import Item, Rules

# A cycle of n rules becomes n² rules, so larger ones are left as they are.
_MAX_CYCLE = 24
_MAX_SEARCHED = 200


def without_right_recursion(rules: Rules) -> Rules:
    """Return rules for the same language with left recursion in place of right recursion.

    For each rule of a cycle, a new rule matches the text that leads up to a call of it.
    """
    tail_calls = {name: dict.fromkeys(filter(None, map(_tail_call, rule))) for name, rule in rules.items()}
    result = dict(rules)
    for name in rules:
        # Every cycle passes through a rule that the user named.
        cycle = [] if name.startswith("(") else _cycle(name, tail_calls)
        if not 0 < len(cycle) <= _MAX_CYCLE:
            continue
        leads: Rules = {f"{name} to {member}": [[]] if member == name else [] for member in cycle}
        exits = []
        for member in cycle:
            lead = Item(f"{name} to {member}")
            for items in rules[member]:
                if (called := _tail_call(items)) not in cycle:
                    exits.append([lead, *items])
                    continue
                leads[f"{name} to {called}"].append([lead, *items[:-1]])
                if items[-1].min_count == 0:
                    exits.append([lead, *items[:-1]])
        if exits:
            result |= {name: exits, **leads}
    return result


def _tail_call(items: list[Item]) -> str | None:
    return items[-1].atom if items and items[-1].max_count == 1 and isinstance(items[-1].atom, str) else None


def _cycle(name: str, tail_calls: dict[str, dict[str, None]]) -> list[str]:
    """Return the rules on the paths from `name` back to itself by tail calls alone."""
    callers: dict[str, list[str]] = {name: []}
    reached = [name]
    for caller in reached:
        if len(reached) + len(tail_calls[caller]) > _MAX_SEARCHED:
            continue
        for called in tail_calls[caller]:
            if called not in callers:
                reached.append(called)
            callers.setdefault(called, []).append(caller)
    cycle = list(callers[name])
    for member in cycle:
        cycle += [caller for caller in callers[member] if caller not in cycle]
    return cycle
