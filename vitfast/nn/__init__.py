"""The encoder that every family runs on. Private: the families' classes are the public surface.

    model --adapter--> gate --> plan --> runner --> ops

docs/architecture.md tells what each part knows.
"""

from vitfast.nn._adapter import Adapter, Block, Branch, checkpoint_of
from vitfast.nn._cache import Cache, KeyValueCache
from vitfast.nn._drop_in import DropIn, Embedded, Fused, ReadsFirstRow, adopt, output_options, pool
from vitfast.nn._encoder import Encoded, Rows, encode
from vitfast.nn._explain import explain
from vitfast.nn._frozen import mark_frozen, unfreeze
from vitfast.nn._gate import is_hooked, is_plain, is_tokenwise, may_stand_in
from vitfast.nn._inputs import attention_mask_4d, check_text, picked
from vitfast.nn._leaves import embed_patches, normalize, project
from vitfast.nn._plan import Plan, plan_alone, plan_of
from vitfast.nn._weight_watch import WeightWatch

__all__: list[str] = []
