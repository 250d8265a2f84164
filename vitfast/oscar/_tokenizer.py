"""BERT's WordPiece tokenizer with the 2019 interface of Oscar's scripts, on the tokenizers library."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from vitfast.io import read_json, read_text, staged_folder, whole_characters, write_json
from vitfast.oscar._files import HUB_OPTIONS, PathLike, find_file, require_file

_SPECIAL = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_CLEAN_UPS = {  # applied in order
    **{f" {mark}": mark for mark in ".?!,"},
    " ' ": "'",
    " n't": "n't",
    " 'm": "'m",
    " do not": " don't",
    **{f" {ending}": ending for ending in ("'s", "'ve", "'re")},
}


class BertTokenizer:
    """BERT's WordPiece tokenizer, as Oscar's scripts call it.

    Args:
        vocab_file: a vocab.txt, with a token on each line, or a tokenizer.json of transformers.
        do_lower_case: lower the text's case and strip its accents.
    """

    unk_token, sep_token, pad_token, cls_token, mask_token = _SPECIAL.values()

    def __init__(self, vocab_file: PathLike, do_lower_case: bool = True) -> None:
        if Path(vocab_file).suffix == ".json":
            try:
                vocab = read_json(vocab_file)["model"]["vocab"]
                tokens = sorted(vocab, key=vocab.get)
            except (KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"{vocab_file} holds no WordPiece vocabulary") from error
        else:
            tokens = read_text(vocab_file).removesuffix("\n").split("\n")
        self.do_lower_case = do_lower_case
        self.ids_to_tokens = dict(enumerate(tokens))
        self.vocab = {token: index for index, token in enumerate(tokens)}
        self.added_tokens_encoder: dict[str, int] = {}
        if absent := [token for token in self.all_special_tokens if token not in self.vocab]:
            raise ValueError(f"{vocab_file} is no BERT vocabulary: it lacks {', '.join(absent)}")
        self.all_special_ids = [self.vocab[token] for token in self.all_special_tokens]
        self.unk_token_id, self.sep_token_id, self.pad_token_id, self.cls_token_id, self.mask_token_id = (
            self.all_special_ids
        )
        self._backend = Tokenizer(models.WordPiece(self.vocab, unk_token=self.unk_token))
        self._backend.normalizer = normalizers.BertNormalizer(lowercase=do_lower_case)
        self._backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self._backend.add_special_tokens(self.all_special_tokens)

    @classmethod
    def from_pretrained(
        cls, name: PathLike, do_lower_case: bool | None = None, cache_dir: PathLike | None = None, **hub: Any
    ) -> Self:
        """Read a stored tokenizer.

        Args:
            name: a folder, a vocabulary file or a Hugging Face name.
            do_lower_case: by default as tokenizer_config.json says, or else true.
            cache_dir: where downloads are kept.
            hub: `token`, `revision`, `local_files_only`, `force_download`, `proxies` or `subfolder`.
        """
        if unknown := hub.keys() - HUB_OPTIONS:
            raise TypeError(f"from_pretrained takes no {', '.join(sorted(unknown))}")

        def beside(file: str) -> dict[str, Any]:
            found = None if Path(name).is_file() else find_file(name, file, cache_dir=cache_dir, **hub)
            return {} if found is None else read_json(found)

        vocab_file = require_file(name, "vocab.txt", "tokenizer.json", cache_dir=cache_dir, **hub)
        if do_lower_case is None:
            do_lower_case = beside("tokenizer_config.json").get("do_lower_case", True)
        tokenizer, added = cls(vocab_file, do_lower_case), beside("added_tokens.json")
        tokenizer.add_tokens(sorted(added, key=added.__getitem__))
        return tokenizer

    def save_pretrained(self, save_directory: PathLike) -> None:
        """Write the vocabulary and its settings, whole or not at all.

        Args:
            save_directory: a folder.
        """
        lines = "".join(f"{self.ids_to_tokens[index]}\n" for index in range(self.vocab_size))
        with staged_folder(save_directory) as stage:
            (stage / "vocab.txt").write_text(lines, encoding="utf-8")
            write_json(stage / "added_tokens.json", self.added_tokens_encoder)
            write_json(stage / "special_tokens_map.json", _SPECIAL)
            write_json(stage / "tokenizer_config.json", {"do_lower_case": self.do_lower_case})

    @property
    def all_special_tokens(self) -> list[str]:
        return list(_SPECIAL.values())

    @property
    def vocab_size(self) -> int:
        return len(self) - len(self.added_tokens_encoder)

    def __len__(self) -> int:
        return len(self.ids_to_tokens)

    def add_tokens(self, new_tokens: Iterable[str]) -> int:
        """Extend the vocabulary, and return how many tokens were new.

        Args:
            new_tokens: words that are never split.
        """
        known = self.vocab.keys() | self.added_tokens_encoder.keys()
        fresh = [token for token in dict.fromkeys(new_tokens) if token not in known]
        self._backend.add_tokens(fresh)
        for index, token in enumerate(fresh, len(self)):
            self.added_tokens_encoder[token], self.ids_to_tokens[index] = index, token
        return len(fresh)

    def encode(self, text: str) -> list[int]:
        """The pieces' ids, with no [CLS] or [SEP] around them.

        Args:
            text: any text.
        """
        return self._backend.encode(whole_characters(text)).ids

    def tokenize(self, text: str) -> list[str]:
        """The pieces of a text.

        Args:
            text: any text.
        """
        return self.convert_ids_to_tokens(self.encode(text))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """An id, or a list of them.

        Args:
            tokens: one or several. Whatever is no known token, such as a number, is [UNK].
        """
        if isinstance(tokens, str) or not isinstance(tokens, Iterable):
            return self.vocab.get(tokens, self.added_tokens_encoder.get(tokens, self.unk_token_id))
        return [self.convert_tokens_to_ids(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> Any:
        """A token, or a list of them.

        Args:
            ids: one or several.
            skip_special_tokens: leave [CLS], [SEP] and their like out of a list.
        """
        if isinstance(ids, int):
            return self._convert_id_to_token(ids)
        skipped = self.all_special_ids if skip_special_tokens else ()
        return [self._convert_id_to_token(index) for index in map(int, ids) if index not in skipped]

    def _convert_id_to_token(self, index: int) -> str:  # the captioning script calls it
        return self.ids_to_tokens.get(index, self.unk_token)

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        """Pieces joined into words.

        Args:
            tokens: pieces, as `tokenize` gives them.
        """
        return " ".join(tokens).replace(" ##", "").strip()

    def decode(
        self,
        token_ids: Iterable[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool = True,
    ) -> str:
        """The text that ids stand for.

        Args:
            token_ids: the ids.
            skip_special_tokens: leave out [CLS], [SEP] and their like.
            clean_up_tokenization_spaces: close up punctuation and contractions.
        """
        text = self.convert_tokens_to_string(self.convert_ids_to_tokens(token_ids, skip_special_tokens))
        for spaced, joined in _CLEAN_UPS.items() if clean_up_tokenization_spaces else ():
            text = text.replace(spaced, joined)
        return text
