"""A block-diffusion language model of Gated DeltaNet, attention and expert layers."""
