# %%xla_spawn: generated from a notebook cell. This line stands for the magic's.
import enum, functools
from xla_magic import log
class Mode(enum.Enum):
    FAST = 1
class Dotted(dict):
    __getattr__ = dict.get
class Made:
    @functools.cached_property
    def kind(self): return __class__.__name__
@functools.lru_cache
def double(n): return 2 * n
@functools.singledispatch
def show(value): return 'any'
show.register(int, lambda value: 'int')
def logs(): return log(n=1)
def negative(x): return -x
whole = np.arange(4.0); view = whole[1:]
trained = nn.Parameter(torch.ones(2)); trained.sum().backward()
awkward = dict(
    mode=Mode.FAST, dotted=Dotted(a=1), made=Made(), double=double, show=show, logs=logs,
    device=device, tensor=torch.ones(2).to(device), trained=trained, error=xla_magic.UsageError('a'),
    generator=torch.Generator().manual_seed(3), script=torch.jit.script(negative),
    normed=nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
)
