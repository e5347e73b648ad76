# %%xla_spawn: generated from a notebook cell. This line stands for the magic's.
print('on rank', rank)
model.to(device)
score = Score(rank, step(model, optimizer, X[rank::2].to(device), Y[rank::2].to(device)))
