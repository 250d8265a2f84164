import torch


def captured(step, **options):
    """A CUDA graph of `step`, warmed up as torch advises, and the results that each replay overwrites."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side, **options):
        return graph, step()
