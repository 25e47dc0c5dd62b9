"""Reading of user annotations: masks, boxes and scribbles, in image, COCO, LabelMe, YOLO and VOC formats."""
