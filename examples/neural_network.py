"""A small neural network fitted to budget shares with Adam, and its elasticities by automatic differentiation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jaxcoda as jc
from jaxcoda import elasticities, losses, optim

GOODS = ["food", "fuel", "clothing", "alcohol", "transport", "other"]
COVARIATES = ["spending", "income", "age"]


class Network(eqx.Module):
    """Maps one row of covariates to log shares, which is all that `minimize` asks of a model."""

    layers: eqx.nn.MLP

    def __call__(self, row: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(self.layers(jnp.log(row / jnp.array([90.0, 120.0, 35.0]))))


def main() -> None:
    data = jc.datasets.load("uk_budget")
    x, y = data[COVARIATES].to_numpy(float), jc.closure(data[GOODS]).to_numpy()
    network = Network(eqx.nn.MLP(3, len(GOODS), width_size=4, depth=1, activation=jnp.tanh, key=jax.random.key(0)))
    # A network has no sharp optimum, so the tolerance on the gradient is loose.
    solution = optim.minimize(network, losses.kl, x, y, optimizer=optax.adam(0.01), tol=2e-4)
    print(f"Converged: {solution.converged}, after {solution.steps} steps, at objective {solution.objective:.2f}")

    def shares(row: jax.Array) -> jax.Array:
        return jnp.exp(solution.model(row))

    by_row = jax.jit(jax.vmap(lambda row: elasticities.jacobian(shares, row)))(x)
    logit = jc.fit("y ~ log(spending) + log(income) + log(age)", data, parts={"y": GOODS})
    print(f"The logit's objective is {logit.objective:.2f}.\n\nAverage elasticity of each share to total spending:")
    table = {"network": np.mean(by_row, axis=0)[:, 0], "logit": logit.elasticities("spending").estimate.to_numpy()}
    print(pd.DataFrame(table, GOODS).round(2))


if __name__ == "__main__":
    main()
