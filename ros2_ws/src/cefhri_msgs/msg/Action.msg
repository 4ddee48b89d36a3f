# The prediction for a camera's most recent window of frames.

string UNKNOWN="unknown"

std_msgs/Header header  # of the newest frame
string label            # the top class, or UNKNOWN if its score is too low
float64 score           # the top class's score, 0 to 1
ClassScore[] results    # every class, in the model's order; 1 minus their sum is the probability of none
uint32 model_version
