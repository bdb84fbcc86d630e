"""Values as protobuf messages, bytes and files."""

from onnxbind.values._proto._decode import from_proto as from_proto
from onnxbind.values._proto._encode import Spill as Spill
from onnxbind.values._proto._encode import checked_array as checked_array
from onnxbind.values._proto._encode import checked_keys as checked_keys
from onnxbind.values._proto._encode import encoded_strings as encoded_strings
from onnxbind.values._proto._encode import raw_data as raw_data
from onnxbind.values._proto._io import dumps as dumps
from onnxbind.values._proto._io import load as load
from onnxbind.values._proto._io import load_guessing as load_guessing
from onnxbind.values._proto._io import loads as loads
from onnxbind.values._proto._io import save as save
from onnxbind.values._proto._io import stored_name as stored_name
from onnxbind.values._proto._io import to_proto as to_proto
from onnxbind.values._proto._io import write_message as write_message
from onnxbind.values._proto._io import write_with_external_data as write_with_external_data
from onnxbind.values._proto._packing import is_packed as is_packed
from onnxbind.values._proto._packing import pack as pack
from onnxbind.values._proto._packing import payload_size as payload_size
from onnxbind.values._proto._packing import unpack as unpack
from onnxbind.values._proto._payloads import MissingExternalData as MissingExternalData
from onnxbind.values._proto._payloads import Payloads as Payloads
from onnxbind.values._proto._tensor_reader import array_from_bytes as array_from_bytes
from onnxbind.values._proto._tensor_reader import string_array as string_array
