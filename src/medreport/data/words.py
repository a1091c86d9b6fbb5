"""Splits text into words as a data set's `words` setting says, and into tokens that spell it again.

Such a token begins with a space if one stood before it, so joining the tokens gives the text back.
"""

import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path

from medreport.data.languages import UNSPACED
from medreport.errors import MedreportError
from medreport.files import digest
from medreport.plugins import file_of, load_function, user_code_digest
from medreport.settings import unknown

# With these settings, every protocol splits text by its own rule. `auto` takes `papers` for English.
WITHOUT_SPLITTER = ("auto", "papers", "written")
UNKNOWN = "<unk>"

_WITH_DICTIONARY = "jieba:"  # The path of a dictionary of further terms follows.
_WITH_TERMS = "jieba\n"  # That dictionary's lines follow. Plans and models store this form.
_PLACEHOLDER = "_[A-Za-z0-9]+_"  # Some data sets put `_SCM_` and the like in place of a size or a place.
_STARTS_UNSPACED = re.compile(f"[{UNSPACED}]")
_SPACES = re.compile(r"[^\S\u3000]+")  # An ideographic space is a token of its own.
_LINE_END = re.compile(r"(?<=[.!?:;。！？：；])[ \t\r]*\n\s*")  # Any other line break only wraps a sentence.


class Splitter:
    """Splits text into words with jieba, or with a user's function.

    `self.setting` is stored in plans and models. For `jieba:FILE`, it holds the dictionary's terms in place
    of the path, so the splitter can be rebuilt without that file.
    """

    def __init__(self, setting: str) -> None:
        if file := dictionary_file(setting):
            setting = _WITH_TERMS + _read_terms(file)
        self.setting = setting
        if setting.startswith(_WITH_TERMS):
            terms = setting.removeprefix(_WITH_TERMS)
            self._function = _load_jieba(terms)
            self.signature = f"jieba-{version('jieba')}-{digest(terms)[:8]}"
        elif file := file_of(setting):
            self._function = load_function(setting)
            self.signature = f"{setting.rpartition(':')[2]}-{user_code_digest(file)[:8]}"
        else:
            self._function = _load_jieba("")
            self.signature = f"jieba-{version('jieba')}"
        self.split_stretch = lru_cache(2**16)(self._split_stretch)

    def __call__(self, text: str) -> list[str]:
        """Returns a text's words. The function sees each stretch between two spaces by itself."""
        stretches = text.replace(UNKNOWN, f" {UNKNOWN} ").split()
        return [word for stretch in stretches for word in self.split_stretch(stretch)]

    def _split_stretch(self, stretch: str) -> list[str]:
        if stretch == UNKNOWN:
            return [stretch]
        try:
            words = self._function(stretch)
            if isinstance(words, str):
                raise TypeError("it returned one string")
            return [part for word in words for part in str.split(word)]
        except Exception as error:  # Its own message may quote a report.
            raise MedreportError(
                f"{self.setting.splitlines()[0]} failed with a {type(error).__name__}. It must take a text, "
                "and return a list of its words."
            ) from error


def get_splitter(setting: str) -> Splitter | None:
    """Returns the splitter that a `words` setting names, or None if it names none."""
    if setting in WITHOUT_SPLITTER:
        return None
    if not (setting == "jieba" or setting.startswith((_WITH_DICTIONARY, _WITH_TERMS)) or file_of(setting)):
        valid = [*WITHOUT_SPLITTER, "jieba", "jieba:terms.txt", "my_file.py:name"]
        raise unknown("way to split words:", setting, valid)
    return Splitter(setting)


def dictionary_file(setting: str) -> Path | None:
    """Returns the file in the setting `jieba:FILE`, or None for any other setting."""
    if not setting.startswith(_WITH_DICTIONARY):
        return None
    return Path(setting.removeprefix(_WITH_DICTIONARY)).expanduser()


def with_dictionary_in(folder: Path, setting: str) -> str:
    """Returns the setting with the path of any dictionary taken from `folder`."""
    return f"{_WITH_DICTIONARY}{folder / file}" if (file := dictionary_file(setting)) else setting


def written_tokens(text: str, splitter: Splitter | None = None) -> list[str]:
    """Returns tokens that spell the text, with its case and its punctuation.

    Without a splitter, a token is a word, a placeholder, a mark, or one character of a script without spaces.
    """
    if splitter is None:
        return _token_pattern().findall(_with_leading_spaces(text))
    tokens = []
    for space, stretch in re.findall(r"( ?)(\S+|[\n\u3000])", _with_leading_spaces(text)):
        words = [stretch] if stretch.isspace() else splitter.split_stretch(stretch)
        # A splitter that drops the mark between two words would otherwise join them.
        later_words = words[1:] if "".join(words) == stretch else map(with_leading_space, words[1:])
        tokens += [space + words[0], *later_words] if words else []
    return tokens


def join_tokens(tokens: Iterable[str]) -> str:
    """Returns the text that written tokens spell."""
    return "".join(tokens).replace("\n ", "\n").strip()


def fewest_tokens(text: str, id_of: Mapping[str, int], unknown_id: int) -> list[int]:
    """Returns the ids of the fewest known tokens that spell a text. Each stretch that none spells is unknown.

    It stands in for a splitter that is not at hand.
    """
    text = _with_leading_spaces(text)
    longest = max(map(len, id_of))
    # For each prefix of the text, this holds the number of its unknown characters, and its ids.
    best: list[tuple[int, tuple[int, ...]]] = [(0, ())]
    for end in range(1, len(text) + 1):
        missed, ids = best[-1]
        candidates = [(missed + 1, ids if ids[-1:] == (unknown_id,) else (*ids, unknown_id))]
        for start in range(max(0, end - longest), end):
            if (token := text[start:end]) in id_of:
                candidates.append((best[start][0], (*best[start][1], id_of[token])))
        best.append(min(candidates, key=lambda candidate: (candidate[0], len(candidate[1]))))
    return list(best[-1][1])


def with_leading_space(text: str) -> str:
    """Returns text after a space, unless its script has none."""
    return text if _STARTS_UNSPACED.match(text) else f" {text}"


def _with_leading_spaces(text: str) -> str:
    """Returns a text with single spaces. One starts each line, so its first word is spelt as any other."""
    lines = (_SPACES.sub(" ", line) for line in _LINE_END.split(text.strip()) if line)
    return "\n".join(map(with_leading_space, lines))


@cache
def _token_pattern() -> re.Pattern[str]:
    # Python's `\w` lacks the vowel signs and accents that are characters of their own.
    signs = "".join(chr(code) for code in range(0x300, 0x3000) if unicodedata.category(chr(code))[0] == "M")
    letters = rf"(?:[^\W_{UNSPACED}]|[{signs}])+"
    word = rf"{letters}(?:(?:[-'’]|(?<=\d)[.,](?=\d)){letters})*"
    return re.compile(rf" ?(?:{UNKNOWN}|{_PLACEHOLDER}|[{UNSPACED}]|{word}|[^ ])")


def _read_terms(file: Path) -> str:
    """Returns the lines of a dictionary, which jieba wants in UTF-8."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not saved as UTF-8")
        raise MedreportError(f"Cannot read jieba's dictionary {file}: {cause}.") from None
    return "\n".join(filter(None, map(str.strip, lines)))


@cache
def _load_jieba(terms: str) -> Callable[[str], list[str]]:
    """Returns jieba's splitter, with its own dictionary and these lines. It keeps a placeholder whole."""
    try:
        import jieba
    except ImportError:
        raise MedreportError("`words: jieba` needs jieba: install the extra `jieba`.") from None
    tokenizer = jieba.Tokenizer()
    # Its own start would print, and would trust a cache in the temporary folder that all users share.
    tokenizer.FREQ, tokenizer.total = tokenizer.gen_pfdict(tokenizer.get_dict_file())
    tokenizer.initialized = True
    tokenizer.load_userdict(io.StringIO(terms))

    def split(text: str) -> list[str]:
        parts = re.split(f"({_PLACEHOLDER})", text)  # Every second part is a placeholder.
        return [
            word
            for index, part in enumerate(parts)
            for word in ([part] if index % 2 else tokenizer.cut(part))
        ]

    return split
