"""Reading users' files and writing ours. The names here are for the rest of vitfast."""

from vitfast.io._checkpoints import check_finite, check_source, load_complete, load_partly, loading
from vitfast.io._folders import file_named_in, files_in, is_hidden
from vitfast.io._hw import picture_size
from vitfast.io._images import (
    WHITE,
    UnknownWhiteError,
    decode_image,
    find_images,
    is_picture,
    open_image,
    pictures_in,
    upright_rgb,
)
from vitfast.io._json import holds_list, json_items
from vitfast.io._limits import (
    BATCH,
    CLASSES,
    COUNT,
    MODEL_LIMITS,
    PIXELS,
    SHARE,
    TOKENS,
    WORKERS,
    Range,
    check_fields,
    check_limits,
    check_memory,
    check_model_size,
    limits_of,
    warn_unknown_fields,
)
from vitfast.io._tables import NoHeaderError, Row, read_table, write_csv
from vitfast.io._text import (
    parse_json,
    read_json,
    read_lines,
    read_settings,
    read_text,
    whole_characters,
    write_json,
)
from vitfast.io._tsv import TsvFile, tsv_line, write_tsv
from vitfast.io._writing import MODEL_FILES, STAGE_PREFIX, check_vacant, result_file, staged_folder

__all__: list[str] = []
