"""Small DICOM files."""

import io
import warnings

import pydicom
from pydicom.dataset import Dataset


def encode_dicom(values, interpretation="MONOCHROME2", bits=12, **tags):
    dataset = Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, interpretation, bits)
    with warnings.catch_warnings(action="ignore"):
        dataset.update(tags)
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()
