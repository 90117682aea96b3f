"""`dynvm.explain`: what a model's shapes are, what they require, and what memory they take."""
