"""Code as people write it for one GPU gives, on several ranks, what one plain CPU process gives."""

import pytest

from tests.cells import IMPORTS, PROBLEM

TINY_BERT = """
import transformers
torch.manual_seed(0)
words = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]', *'abcdef']
transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained('tiny')
config = transformers.BertConfig(
    vocab_size=11, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
)
transformers.BertModel(config).save_pretrained('tiny')
"""


@pytest.fixture
def kernel(frameworks):
    frameworks.run(IMPORTS + PROBLEM)
    return frameworks


@pytest.mark.stacks
def test_inference_mode_is_no_grad(kernel):
    kernel.run("""
@torch.inference_mode()
def predict(x):
    return model(x[:4]).view(-1)
""")
    kernel.run("""%%xla_spawn -n 1 --out results,modes
x, modes = X.to(device), []
model.to(device)
with torch.inference_mode():
    results = [model(x[:4]).view(-1)]
    modes.append(torch.is_grad_enabled())
    with torch.inference_mode(False):
        modes.append(torch.is_grad_enabled())
    modes.append(torch.is_grad_enabled())
results += [predict(x), torch.compile(predict, backend='openxla')(x)]
modes += [torch.is_grad_enabled(), any(result.requires_grad for result in results)]
""")
    kernel.run("torch.testing.assert_close(results, [predict(X)] * 3)")
    assert kernel.value("modes") == [False, True, False, True, False]


def test_a_sentence_transformer_encodes(kernel):
    kernel.run(f"""{TINY_BERT}
from sentence_transformers import SentenceTransformer
encoder, texts = SentenceTransformer('tiny', device='cpu'), ['a b', 'c d e', 'f']
""")
    kernel.run("%%xla_spawn -n 1 --out vectors\nvectors = encoder.to(device).encode(texts)")
    kernel.run("torch.testing.assert_close(vectors, encoder.encode(texts))")
