"""The batches of an epoch. They follow from the seed and the epoch alone, so a resumed run sees the same."""

import torch

from muonbench.data.augment import Augmentation
from muonbench.data.images import Batches
from muonbench.runtime import ranks
from muonbench.runtime.randomness import derive_seed, generator
from muonbench.training.plan import Plan


def epoch_batches(plan: Plan, epoch: int, steps: slice, device: torch.device, workers: int) -> Batches:
    """This rank's share of these steps' batches."""
    recipe, shape = plan.recipe, (plan.steps_per_epoch, plan.recipe.batch_size)
    random, labels = generator(recipe.seed, "order", epoch), plan.training.labels.cpu()
    if recipe.balance:
        order = torch.multinomial(1 / labels.bincount()[labels], len(labels), replacement=True, generator=random)
    else:
        order = torch.randperm(len(labels), generator=random)
    mine = order[: shape[0] * shape[1]].view(shape)[steps].chunk(ranks.count(), 1)[ranks.rank()]
    seed = derive_seed(recipe.seed, "augment", epoch)
    augment = Augmentation(seed, recipe.crop_padding, recipe.flip, recipe.crop_area) if recipe.augment else None
    size = mine.shape[1]
    count = min(size - 1, max(1, round(recipe.extra_share * size))) if plan.extra else 0
    real = plan.streamed.stream(mine[:, : size - count], augment, device, workers)
    if not (plan.extra and count):
        return real
    drawn = torch.randint(len(plan.extra), shape, generator=generator(recipe.seed, "extra", epoch))
    ids = drawn[steps].chunk(ranks.count(), 1)[ranks.rank()][:, :count]
    extra = plan.extra.stream(ids, augment, device, workers)
    # Both kinds are spread evenly, as a batch is later cut by position among norms and accumulation steps.
    places = torch.cat([(torch.arange(each) + 0.5) / each for each in (size - count, count)]).argsort(stable=True)
    places = places.to(device)
    return (
        (torch.cat([x, more_x])[places], torch.cat([y, more_y])[places])
        for (x, y), (more_x, more_y) in zip(real, extra, strict=True)
    )
