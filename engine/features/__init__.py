"""Activations of whole images and of image segments."""
