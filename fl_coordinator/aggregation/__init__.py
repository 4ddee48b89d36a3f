"""FedAvg and the other aggregators, and bounds on a client's influence."""
