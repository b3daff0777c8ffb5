"""hipDNN's convention: describe tensors by UID, plan once, and execute on any buffers."""

import numpy as np

from ck_py import plans

shape, channels = (16, 8, 128, 256), (256,)
x = plans.Tensor(1, shape, "f32")
normalised = plans.Tensor(2, shape, "f32")  # lies between the two steps, so it needs no buffer
y = plans.Tensor(3, shape, "f32")
scale, bias, mean, var = (plans.Tensor(uid, channels, "f32") for uid in (4, 5, 6, 7))
momentum = plans.Scalar(8)  # given at each execution, whereas epsilon is fixed

plan = plans.Plan(
    plans.BatchnormForward(
        x=x,
        y=normalised,
        axis=-1,
        scale=scale,
        bias=bias,
        epsilon=1e-5,
        momentum=momentum,
        running_mean=mean,
        running_var=var,
        next_running_mean=mean,
        next_running_var=var,
        activation=plans.FusedActivation("relu", input_uid=normalised.uid, output=y),
    ),
    device="cpu",
)
print(f"{plan.instance} needs a workspace of {plan.workspace_size} bytes")
workspace = np.empty(plan.workspace_size, np.uint8)

random = np.random.default_rng(0)
buffers = {
    t.uid: random.uniform(0.5, 1.5, t.shape).astype(np.float32) for t in (y, scale, bias, mean, var)
}
batch_means = []
for step in range(1, 4):
    batch = random.normal(step, 2, shape).astype(np.float32)
    # A momentum of 1/step makes the running mean the plain average of the batches so far.
    plan.execute({**buffers, x.uid: batch, momentum.uid: 1 / step}, workspace)

    rows = batch.reshape(-1, 256).astype(np.float64)
    batch_means.append(rows.mean(0))
    expected = (batch - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5) * buffers[scale.uid]
    np.testing.assert_allclose(buffers[y.uid], (expected + buffers[bias.uid]).clip(0), atol=1e-5)
    np.testing.assert_allclose(buffers[mean.uid], np.mean(batch_means, 0), rtol=1e-5)
    print(f"step {step} is correct")
