from ._pool import Call as Call
from ._pool import Ending as Ending
from ._pool import Pool as Pool
