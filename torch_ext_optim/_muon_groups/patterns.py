"""Match `fnmatch` patterns against parameters' names."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase

_CHARACTER_SET = re.compile(r"\[!?\]?[^\]]*\]")


class NameIndex:
    """Spares a pattern such as "*.layers.17.*" a look at every name, since each layer may have a pattern."""

    def __init__(self, names: list[list[str]]) -> None:
        """`names` has all the names of each parameter."""
        self._names = names
        self._numbers_by_word: defaultdict[str, set[int]] = defaultdict(set)
        for number, spellings in enumerate(names):
            for name in spellings:
                for word in name.split("."):
                    self._numbers_by_word[word].add(number)

    def matching(self, pattern: str) -> list[int]:
        """The numbers of the parameters that have a matching name, in order."""
        # What the pattern spells out between two dots is a whole word of every name that it matches.
        words = [word for word in _CHARACTER_SET.sub("?", pattern).split(".") if not {"*", "?"} & set(word)]
        having_word = sorted((self._numbers_by_word[word] for word in words), key=len)
        candidates = sorted(set.intersection(*having_word)) if words else range(len(self._names))
        return [n for n in candidates if any(fnmatchcase(name, pattern) for name in self._names[n])]
