"""Random-walker cosegmentation (Collins et al., 2012): one QP per image, coupled by histograms."""
