"""After DCL (Li et al., CVPR 2023): retrieved reports extend a graph, and contrast trains the retrieval."""

from medreport.methods.dcl.method import Dcl

__all__ = ["Dcl"]
