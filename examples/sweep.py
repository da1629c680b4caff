"""What does hurrying cost? A sweep of the ponder weight, on a server that `haltode serve` runs."""

import haltode

client = haltode.Client()
sweep = client.sweep(
    "annuli_2d",
    {"loss.ponder_weight": [0.001, 1.0]},
    seeds=2,
    overrides={"train.epochs": 10, "optimizer.lr": 0.01},
    name="What does hurrying cost?",
)
print(f"Watch it at {client.url}/#/sweeps/{sweep}")
client.wait(sweep)

for row in client.table(sweep):
    weight, figures = row["values"]["loss.ponder_weight"], row["metrics"]
    accuracy, time = figures["accuracy"], figures["halt_time_mean"]
    print(f"weight {weight}: accuracy {accuracy['mean']:.3f}, halting time {time['mean']:.3f}")

quickest = min(client.jobs(sweep=sweep), key=lambda job: job["result"]["halt_time_mean"])
prediction = client.load_model(quickest["id"]).predict([[0.0, 0.1], [1.2, 0.0]])
print(prediction.labels, prediction.halt_time)
