"""The encoder that every family runs on. Private: the families' classes are the public surface.

    model --adapter--> gate --lowering--> program --> an interpreter

docs/architecture.md tells what each part knows.
"""

from vitfast.nn._adapter import Adapter, Block, Branch, Embeddings, checkpoint_of
from vitfast.nn._cache import Cache, KeyValueCache
from vitfast.nn._drop_in import (
    DropIn,
    Embedded,
    ForwardsOptions,
    Fused,
    ReadsFirstRow,
    adopt,
    output_options,
    pool,
)
from vitfast.nn._encode import encode
from vitfast.nn._encoder import Encoder, encoder_of
from vitfast.nn._explain import explain
from vitfast.nn._frozen import PRECISIONS, Frozen, mark_frozen, unfreeze
from vitfast.nn._gate import (
    Refusal,
    container_refusal,
    is_hooked,
    is_ordinary,
    is_plain,
    is_tokenwise,
    is_unpatched,
)
from vitfast.nn._inputs import attention_mask_4d, check_text, picked
from vitfast.nn._interpreter import run_by_ops
from vitfast.nn._layouts import Encoded, Rows
from vitfast.nn._leaves import embed_patches, normalize, pack_projection, project
from vitfast.nn._outputs import model_output
from vitfast.nn._watch import Watch
from vitfast.nn._weight_watch import WeightWatch

__all__: list[str] = []
