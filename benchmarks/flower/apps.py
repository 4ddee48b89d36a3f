"""The workload as a ServerApp and a ClientApp, for SuperLink and its SuperNodes."""

import time
from pathlib import Path

import workload
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

client_app = ClientApp()
server_app = ServerApp()


@client_app.train()
def handle_train_message(message: Message, context: Context) -> Message:
    """Reply with the received model plus this client's update."""
    client_index = context.node_config["partition-id"]
    received_arrays = message.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord(workload.apply_update(received_arrays, workload.generate_update(client_index)))
    metrics = MetricRecord({"num-examples": workload.get_example_count(client_index)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server_app.main()
def run_server(grid: Grid, context: Context) -> None:
    """Run FedAvg with all clients in every round, verify the model, and write the rounds' durations."""
    config = context.run_config
    client_count = config["client-count"]
    evaluation_times_s: list[float] = []
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=client_count, min_available_nodes=client_count)
    result = strategy.start(
        grid,
        ArrayRecord(workload.create_initial_arrays()),
        config["round-count"],
        # Flower calls this before the first round, and after each round.
        evaluate_fn=lambda *_: evaluation_times_s.append(time.perf_counter()),
    )
    round_end_times_s = evaluation_times_s[1:]
    workload.verify_arrays(result.arrays.to_numpy_ndarrays(), client_count, len(round_end_times_s))
    workload.write_round_durations(Path(config["output-directory"]), round_end_times_s)
