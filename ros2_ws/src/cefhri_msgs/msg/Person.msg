# The prediction for one tracked person.

uint32 WHOLE_FRAME=0

uint32 track_id  # from 1; WHOLE_FRAME is the one entry of a camera whose people are not detected
float64[4] box   # left, top, right and bottom, as fractions of the whole frame; for a lost track, the last box
string zone      # the name of the person's zone, or empty if the camera has no zones
string label     # the top class, or Action.UNKNOWN: for a low score, a lost track, or a person past max_people
float64 score    # the top class's score, 0 to 1
