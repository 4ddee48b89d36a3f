string class_id  # the action's name
float64 score
