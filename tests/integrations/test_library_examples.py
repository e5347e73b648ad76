"""The examples that use pretrained models."""

from tests.test_examples import cells, check
from tests.worker.test_mapping import downloaded

# The pretrained model's architecture, at a size that suits CI, with a tokenizer of the same kind.
SMALL_LLAMA = """
import torch, transformers
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained({folder!r})
tokenizer = tokenizer.train_new_from_iterator(['Spell 123: zero one two three four five six seven eight nine', 'A prompt of another length'], 512)
tokenizer.save_pretrained('small')
config = transformers.LlamaConfig(
    vocab_size=len(tokenizer), bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id,
    num_hidden_layers=1, hidden_size=16, intermediate_size=16, head_dim=8, tie_word_embeddings=True,
    num_attention_heads=2, num_key_value_heads=1, initializer_range=0.5,
)
transformers.AutoModelForCausalLM.from_config(config).save_pretrained('small')
"""
COUNT_COMPILATIONS = """%%xla_spawn -n 1 --out compilations,reads
import torch_xla.debug.metrics as met
model.to(device).eval()
complete(prompts[0])
complete('A prompt of another length')
compilations = met.counter_value('UncachedCompile')
reads = met.counter_value('aten::_local_scalar_dense')
"""


def test_the_sft_example_generates_the_cpus_tokens_in_few_compilations(frameworks):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = downloaded(
        "distilbert/distilgpt2", ["config.json", "tokenizer*.json", "vocab.json", "merges.txt"]
    )
    frameworks.run(SMALL_LLAMA.format(folder=tokenizer))
    printed = ""
    for cell in cells("sft_lora"):
        printed += frameworks.run(cell.replace(name, "small").replace("steps=20", "steps=2")).text
    assert "Same tokens as on the CPU: True" in printed
    assert "\nWarning" not in printed
    assert len(frameworks.value("set(completions[0])")) > 8
    assert frameworks.value("any(p.any() for n, p in model.named_parameters() if 'lora_B' in n)")
    assert (frameworks.folder / "adapter/adapter_model.safetensors").exists()
    frameworks.run(COUNT_COMPILATIONS)
    assert frameworks.value("compilations") <= 4
    assert not frameworks.value("reads")


def test_the_example_of_two_gpus_learns_on_two_cpu_ranks(frameworks):
    name = "resnet18.a1_in1k"
    source = f"local-dir:{downloaded(f'timm/{name}')}"
    texts = [frameworks.run(cell.replace(name, source)).text for cell in cells("kaggle_two_gpus")]
    check("\n".join(texts), least=85)
    tested = (
        "model[1].eval()(images[folds[0]]).argmax(1).eq(labels[folds[0]]).float().mean().item()"
    )
    assert abs(frameworks.value(f"{tested} - scores[1]")) < 1e-6
