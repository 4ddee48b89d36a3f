# An interval of one action. It is sent when the action starts, and again when it ends.
# Its times are half a window earlier than those of its predictions, to compensate for the model's delay.

string label
builtin_interfaces/Time start
builtin_interfaces/Time end  # provisional until ended is true
float64 score                # the mean from start to end
bool ended
