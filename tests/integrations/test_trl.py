"""trl's SFTTrainer on a tiny Llama, against the same training in one plain CPU process."""

import pytest

from tests.cells import IMPORTS

SETUP = """
import copy, datasets, peft, tokenizers, transformers
from trl import SFTConfig, SFTTrainer
torch.manual_seed(0)
letters = 'abcdefghijklmn'
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(['<pad>', '</s>', *letters])}, '<pad>'))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token='<pad>', eos_token='</s>')
base = transformers.LlamaForCausalLM(transformers.LlamaConfig(
    vocab_size=16, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    pad_token_id=0, eos_token_id=1,
))
rows = datasets.Dataset.from_dict({'text': [' '.join(letters[n:n + 3 + n % 4]) for n in range(8)]})
def train(batch_size, **options):
    arguments = SFTConfig(
        'out', max_steps=3, per_device_train_batch_size=batch_size, learning_rate=0.02, logging_steps=1,
        pad_to_multiple_of=8, **options
    )
    trainer = SFTTrainer(copy.deepcopy(base), arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    return trainer.model, [row[name] for row in trainer.state.log_history[:-1] for name in ('loss', 'grad_norm')]
def logits(model):
    return model.eval()(torch.arange(2, 10)[None]).logits.detach()
"""
FSDP = (
    "fsdp=True, fsdp_config=dict(xla=True, xla_fsdp_v2=True, "
    "transformer_layer_cls_to_wrap=['LlamaDecoderLayer'])"
)


def test_sft_trainer_with_its_defaults_trains_as_on_one_cpu(frameworks):
    kernel = frameworks
    kernel.run(IMPORTS + SETUP)
    kernel.run(
        "%%xla_spawn -n 1 --backend torch --out plain,expected\n"
        "plain, expected = train(8, use_cpu=True, bf16=False)"
    )
    for flags, arguments in [("", "4"), ("--spmd", f"8, {FSDP}")]:
        cell = f"%%xla_spawn -n 2 {flags} --out model,numbers\nmodel, numbers = train({arguments})"
        assert "\nWarning" not in kernel.run(cell).text
        assert kernel.value("numbers") == pytest.approx(kernel.value("expected"), rel=0.02)
        kernel.run("""saved = type(base).from_pretrained('out/checkpoint-3')
torch.testing.assert_close(logits(saved), logits(model))
torch.testing.assert_close(logits(model), logits(plain), atol=0.05, rtol=0)
assert 'forward' not in vars(model)
assert (logits(model) - logits(base)).abs().max() > 0.2""")


def test_on_a_tpu_the_trainers_bf16_keeps_small_updates(kaggle):
    """bf16=True is SFTTrainer's default, and its default rate is too small to move a bfloat16."""
    kaggle.run(IMPORTS)
    cell = kaggle.run("""%%xla_spawn -n 1 --out moved,types
from transformers import Trainer, TrainingArguments
class Net(nn.Linear):
    def forward(self, input):
        output = super().forward(input)
        types.append(str(output.dtype))
        return {'loss': output.sum()}
net, types = Net(2, 1), []
nn.init.ones_(net.weight)
arguments = TrainingArguments('out', max_steps=1, bf16=True, learning_rate=2e-5, report_to=[], save_strategy='no')
Trainer(net, arguments, train_dataset=[{'input': torch.ones(2)}] * 8).train()
moved = 1 - net.weight.cpu()[0, 0].item()
""")
    assert "\nWarning" not in cell.text
    assert kaggle.value("moved, types") == (pytest.approx(2e-5, rel=0.01), ["torch.bfloat16"])
