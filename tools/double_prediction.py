"""Build D_active by double prediction (Yun et al., section 2.4): a script form of `wsal-cli pseudo-label`.

    python tools/double_prediction.py MODEL.onnx DATASET.json [--classes A,B]
    python tools/double_prediction.py --undo DATASET.json

A double prediction is a pair of detections of different classes, with scores and IoU above 0.5. On each weak train
image that has one, the detection of the image's class is saved in DATASET.json as a pseudo box, and the next training
run treats the image as strongly supervised. All arguments are forwarded to the command, which is implemented in
`mmdet_wsal.active.pseudo_labeling`.
"""

import sys

from wsal_cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "pseudo-label")
    main()
