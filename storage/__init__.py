"""Input and output: images, annotations, video, model files, the record store and exports."""
