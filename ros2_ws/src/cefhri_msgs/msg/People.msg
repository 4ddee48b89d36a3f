# The predictions for the people in a camera's frame. One is published with each Action.

std_msgs/Header header  # equal to the Action's
bool is_known           # false without recent detections; an empty list then does not mean that nobody is there
Person[] people         # the primary person, whom the Action follows, is first
uint32 model_version
