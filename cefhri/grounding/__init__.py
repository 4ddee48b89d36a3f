"""Image captioning and visual question answering, federated through aimNet. No recognizer imports it."""
