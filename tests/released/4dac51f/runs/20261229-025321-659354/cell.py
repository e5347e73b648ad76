# %%xla_spawn: generated from a notebook cell. This line stands for the magic's.
model.to(device)
for _ in range(fold + 1):
    score = Score(fold, step(model, optimizer, X[rank::2].to(device), Y[rank::2].to(device)))
