from ._pool import Ending as Ending
from ._pool import Pool as Pool
from ._pool import Task as Task
